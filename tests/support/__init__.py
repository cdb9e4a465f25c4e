"""What tests of a running node share."""
