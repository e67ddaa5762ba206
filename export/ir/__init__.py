"""The intermediate representation (IR), and the passes on it that do not depend on a runtime."""
