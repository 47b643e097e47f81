"""Who is plugged in here."""
