"""The steps of a request's way. `Application._answer` calls them in order."""
