"""What runs in the fork server and in its children, with torch imported."""
