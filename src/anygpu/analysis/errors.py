"""What can keep an analysis from its figures."""


class AnalysisError(Exception):
    """A tool is missing or fails, a name is unknown, or two sides of a comparison disagree."""
