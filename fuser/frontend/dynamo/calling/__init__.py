"""What stands between a call and its compiled programs."""
