"""The formats of other libraries, one file for each. None imports the library that wrote the data."""
