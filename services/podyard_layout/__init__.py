"""The layout service: the inventory, and the ledger of who holds each chip."""
