"""Read only the fields that are used."""

from dataclasses import replace

from ocldata.execution.plan import ExecutionPlan
from ocldata.operators.base import parse_field_names
from ocldata.sources.base import match_stored_fields
from ocldata.sources.codecs.frames import group_frame_fields
from ocldata.sources.nested import expose_nested_fields


def project_fields(plan: ExecutionPlan) -> ExecutionPlan:
    """Select the fields that the transforms and the option `fields` name. With neither, select all."""
    declared: set[str] = set()
    created: set[str] = set()  # These are not paths into stored fields, even if they contain dots.
    optional: set[str] = set()  # Not required, or possibly created by a preceding transform that does not say so.
    may_create_fields = False
    for transform in (node.transform for node in plan.transforms):
        names = set(parse_field_names(transform.fields))
        created |= set(getattr(transform, "outputs", ())) - names - declared
        optional |= names if may_create_fields else names - set(getattr(transform, "required_fields", names))
        may_create_fields |= getattr(transform, "may_write_any_field", True)
        declared |= names
    declared |= set(parse_field_names(plan.options.fields))
    source = expose_nested_fields(plan.source, declared - created, optional)
    fields = match_stored_fields(source.fields, declared) if declared else source.fields
    clips = {field for node in plan.transforms for field in getattr(node.transform, "clip_fields", ())}
    return replace(
        plan, source=source, fields=group_frame_fields(fields, clips & set(source.sequence_fields), declared)
    )
