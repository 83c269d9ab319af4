"""Stages that decide how samples are ordered, collated and moved to a device."""
