"""One function a dataset layout."""
