"""Answers from Nova, or from `ovn-metadata serve`."""
