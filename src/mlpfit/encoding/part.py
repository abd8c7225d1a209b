"""The base of the records that an encoding is made of."""

import msgspec


class Part(msgspec.Struct, frozen=True, omit_defaults=True, dict=True):
    """An immutable record that is stored in MlpJson. Its fields and their types are its schema.

    So renaming a field, or changing a default, changes the file format.
    """
