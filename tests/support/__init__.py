"""What the tests of several processes share."""
