"""The tests that deploy/check runs."""
