"""The process that runs a slot's items.

It may run under a user's own interpreter, 3.8 or later, where meshd is not installed. So these modules
import only each other, relatively, and as little of the standard library as they can.
"""
