"""The body of a chat completion."""

from typing import Annotated

from qwenlet.core.json import Json
from qwenlet.protocols.bodies import Many, Unsupported, at_most
from qwenlet.protocols.limits import MAX_MESSAGES, MAX_TOOLS
from qwenlet.protocols.openai_common.bodies import ConversationBody
from qwenlet.protocols.openai_common.tools import ToolChoice


class ChatBody(ConversationBody):
    NO_EFFECT = ConversationBody.NO_EFFECT | {"metadata", "prediction", "store"}
    UNSUPPORTED = {
        **ConversationBody.UNSUPPORTED,
        "audio": Unsupported("The model writes only text."),
        "modalities": Unsupported('The model writes only text, so ask for ["text"].', off=(["text"],)),
    }

    messages: Annotated[Many[Json], at_most(MAX_MESSAGES)]  # `chat.messages` validates each, as it does for Python
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    functions: Annotated[Many[Json], at_most(MAX_TOOLS)] = []  # what `tools` replaced
    function_call: ToolChoice | None = None  # what `tool_choice` replaced
    web_search_options: Json | None = None
    continue_final_message: bool | None = None
    return_progress: bool = False

    @property
    def uses_functions(self) -> bool:
        """Whether the client speaks the older dialect, in which a reply has one `function_call`."""
        return bool(self.functions) and not self.tools
