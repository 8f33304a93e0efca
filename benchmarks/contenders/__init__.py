"""Each contender runs in a process of its own, and has a function for each kind of work that it does.

Such a function sets the work up and returns a step to time. The step returns an answer to compare, or a
function that fetches one, where fetching is no part of the work.
"""
