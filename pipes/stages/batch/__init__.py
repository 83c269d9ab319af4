"""Stages that say how samples are ordered, collated and brought to a device."""
