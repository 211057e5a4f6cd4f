"""What follows from a trace: totals, findings, differences and checks. No view is imported here."""
