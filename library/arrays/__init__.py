"""Functions that rearrange or broadcast axes (`axes`), and that search for elements (`searching`)."""
