"""What runs inside the user's program: it checks compiled code against eager, and saves cases."""
