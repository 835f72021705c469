"""`transform` and `restore`, which put the other packages to work on a model."""
