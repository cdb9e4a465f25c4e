"""The rules for clients, whatever their protocol. Nothing here knows a frame or reads a clock."""
