"""Who answers: Nova, or the instance files."""
