"""What a model must be told before it can chain calls. Every request pays for these words."""

INSTRUCTIONS = (
    "Make all the tool calls you can in one turn. Each runs whatever the others return, so leave "
    "any that is only conditional for the next turn. To use the result of an earlier call in "
    'the same turn, write "{{call:1:get_order.id}}" as an argument, or inside text: the call\'s '
    "position in this turn from 1, its tool, then an optional path into its result. In a path, "
    "[0] takes one element, [*] gives a list of all, and [each] repeats your call for every "
    'element: "{{call:1:list_orders.orders[each].id}}".'
)
