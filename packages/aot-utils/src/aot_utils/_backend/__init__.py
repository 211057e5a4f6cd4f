"""`make_backend`. A graph goes through up to three steps, and each is undone at run time.

specialize: one graph for each shape -> partition: pieces that the compiler supports -> simplify:
tensors in and distinct tensors out -> the user's compiler.
"""
