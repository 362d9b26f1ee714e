"""The provisioner: it makes pods when jobs need them, replaces them, and gives them back.

It is optional, and reads no other service's log. The scheduler reports its map and its waiting
jobs, and is told in return what those can expect.

    source     one `[provision.NAME]` table: a kind of pod, and where to get it
    provider   what makes a source's pods: a cloud's API, a site's programs, or this machine
    site       one zone of one source, with the settings that it had when a pod was asked for
    owner      the label that marks a pod as this cluster's
    order      a call that the core wants made to a provider; it is made once the turn is stored
    survey     the order to list a site's pods
    want       a job that waits for hosts, as the scheduler reports it
    blueprint  the hosts that a pod is expected to have, before it exists

`core` takes the turns. `lifecycle` follows each pod's hosts and `reconciling` its provider's word;
`scale_up` finds what pods the wants need, `zones` where to ask, and `scale_down` which pods to give
back. `order_runner` carries out orders.
"""
