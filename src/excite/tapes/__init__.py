"""Recording a call's launches, forward and backward, for a back end to play."""
