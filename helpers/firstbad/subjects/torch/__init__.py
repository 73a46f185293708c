"""A torch model as the search sees it."""
