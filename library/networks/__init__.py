"""What neural networks are built from. Channels come last, as in Conv2D.

convolutions.py   convolution, its transpose and pooling, along one to three axes
layers.py         activations, normalisation, attention, an LSTM cell, and top_k
"""
