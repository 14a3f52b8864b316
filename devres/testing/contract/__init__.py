"""`check_resource`, and the promises that it tests."""
