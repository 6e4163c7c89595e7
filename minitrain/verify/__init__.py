"""Does this model, on this mesh, compute what one process computes?"""
