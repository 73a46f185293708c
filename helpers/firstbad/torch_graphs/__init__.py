"""A torch model as the search sees it: its reference, its operations, and programs cut from them."""
