from .layouts import LayoutMatch as LayoutMatch
