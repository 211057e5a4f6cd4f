"""What runs in the script and in each candidate's process. It needs torch."""
