"""Renders chats through a template, and finds the answers that the loss covers."""
