"""The plan, with the recipes and options that it is made from."""
