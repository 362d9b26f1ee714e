"""The pictures of `podyard map` and `podyard top`.

`picture` turns the map into a *picture*: pods made of *tiles*, one for each host, with a *mark* for
each chip. `terminal` and `svg` draw a picture, and `top_frame` lays out a *frame* of `top`.
"""
