"""`fit`, `minimize` and `sample`: `requests` sends a model, `results` holds the answer, and `tables` prints it."""
