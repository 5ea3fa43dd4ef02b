"""Finding where gates go: the flow of data, the blocks in it, and the seams in those."""
