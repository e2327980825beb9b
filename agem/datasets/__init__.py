"""Public data sets: fetching them, and reading their files without running any code in them."""
