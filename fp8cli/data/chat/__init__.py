"""Renders chats through a template, and finds the answers to learn."""
