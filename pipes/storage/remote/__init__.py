"""Files behind URLs: drivers, requests, listings and fetched ranges."""
