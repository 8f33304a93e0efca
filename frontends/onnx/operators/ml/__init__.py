"""The domain ai.onnx.ml. Tensors hold no text, so classes and categories must be whole numbers.

features.py     what prepares a row of features
predictors.py   linear models and support vector regression, and how scores become probabilities
trees.py        ensembles of decision trees
"""
