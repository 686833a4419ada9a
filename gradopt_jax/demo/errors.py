"""The one kind of failure that the demo reports without a traceback."""


class DemoError(Exception):
    """Its message is for the person who ran the demo."""
