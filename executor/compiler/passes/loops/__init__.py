"""The passes for branches and loops. Those that need simplified bodies are handed the function that makes them.

tidying.py    takes out of a branch or a loop what it need not do
merging.py    makes one branch or loop of two that do the same work
counted.py    turns the gradient of a While into loops whose length is a run-time value
in_place.py   orders steps so that an indexed write can go into the tensor itself
products.py   takes the products that sum to a weight's gradient, and its transpose, out of a loop
"""
