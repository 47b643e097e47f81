"""What an operator relies on when rows are odd, parts fail, and guests misbehave."""
