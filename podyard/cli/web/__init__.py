"""The page that `podyard web` serves. It is one more client, with the user's own credentials.

`server` has the routes, behind the checks of `access_guard`, and `downloads` streams a job's files.
Each module of `screens` is a `Screen` (`screen`): its *feeds* read the cluster again and again, and
its `view` describes what they found as a tree of nodes. `nodes` brings NiceGUI's elements in line
with that tree, and never reads text as markup. `parts` and `charts` are the nodes that screens
share, and `assets` has the style sheet and the keys.
"""
