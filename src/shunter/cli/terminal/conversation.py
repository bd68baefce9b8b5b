"""The turns of a chat, and what becomes of one that does not end well."""

from contextlib import closing

import typer
from prompt_toolkit.history import History

from shunter.cli.terminal.display import Display, tell, without_echo
from shunter.cli.terminal.keyboard import command_in, keyboard, unquoted
from shunter.cli.terminal.partners import Message, Part, Partner
from shunter.errors import ShunterError

_HELP = '''\
/clear     Start again. The system message stays
/bye       Leave, as Ctrl-D does
/help      Show this

"""        Begin and end a message of several lines
Alt-Enter  Add a line
Up, Down   Earlier messages. Ctrl-R searches them
Ctrl-C     Stop an answer, or drop what has been typed'''


class Conversation:
    def __init__(self, partner: Partner, system: str | None, *, markdown: bool) -> None:
        self._partner, self._markdown = partner, markdown
        self._opening: list[Message] = [{"role": "system", "content": system}] if system else []
        self._messages = self._opening
        self._answer = ""
        """As far as it has come."""

    def ask(self, text: str) -> None:
        """Prints the answer as it comes. The turn is kept if that ends by itself."""
        self._answer = ""
        pieces = self._partner([*self._messages, {"role": "user", "content": text}])
        with without_echo(), closing(Display(self._markdown)) as display, closing(pieces):
            for part, piece in pieces:
                self._answer += piece if part is Part.TEXT else ""
                display.add(part, piece)
        self._keep(text)

    def interact(self, history: History) -> None:
        typer.echo("/help lists the commands, and /bye leaves.", err=True)
        with keyboard(history) as session:
            while True:
                typer.echo(err=True)
                try:
                    typed = session.prompt()
                except KeyboardInterrupt:
                    tell("/bye or Ctrl-D leaves.")
                    continue
                except EOFError:
                    return
                match command_in(typed):
                    case None if text := unquoted(typed):
                        self._take_turn(text)
                    case "/bye" | "/exit" | "/quit":
                        return
                    case "/clear":
                        self._messages = self._opening
                        tell("The chat starts again.")
                    case "/help" | "/?":
                        typer.echo(_HELP, err=True)
                    case str(unknown):
                        tell(f'{unknown} is not a command: see /help. To send it, put it in """.')

    def _take_turn(self, text: str) -> None:
        earlier = self._messages
        try:
            self.ask(text)
        except KeyboardInterrupt:
            self._messages = earlier
            if self._answer:
                self._keep(text)
                tell("Stopped. The chat keeps your message and the answer so far.")
            else:
                tell("Stopped before any answer. Your message is left out of the chat.")
        except ShunterError as error:
            tell(str(error), "red")
            tell("This turn is left out of the chat. Up brings your message back.")

    def _keep(self, text: str) -> None:
        turn = {"role": "user", "content": text}, {"role": "assistant", "content": self._answer}
        self._messages = [*self._messages, *turn]
