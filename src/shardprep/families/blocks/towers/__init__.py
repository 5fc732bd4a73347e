"""Vision towers and projectors. They are copied whole, and are described to be checked.

Each function takes a blueprint to fill, the whole config, the vision config and the text model's
hidden size. Names are bare.
"""
