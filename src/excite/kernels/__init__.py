"""One pass over a feature map: its formula, its loop, and its launch on a back end."""
