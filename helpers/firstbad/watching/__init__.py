"""Diagnose what a program compiles or exports, with no change to the program."""
