"""The generator's sentence templates. A leading asterisk holds a template out of training, for validation only.

A slot's name says what fills it. `if` and `then` are the antecedent and the consequent as whole clauses. `ifs`, `thens`
and `who` are verb phrases and a noun phrase in the singular; with a 2 they are in the plural.
"""


def _split_templates(text: str) -> list[str]:
    return [template.strip() for template in text.replace("|", "\n").splitlines() if template.strip()]


# The antecedent comes first, and the consequent may have a pronoun.
IF_FIRST = _split_templates("""
    If {if}, {then} | If {if}, {then} | If {if}, {then} | If {if} then {then} | If {if} then {then}
    If {if} then {then} | If {if}, then {then} | If {if}, then {then} | If {if} {then} | When {if}, {then}
    When {if}, {then} | Whenever {if}, {then} | Once {if}, {then} | As long as {if}, {then}
    Provided that {if}, {then} | Provided {if}, {then} | Where {if}, {then} | In case {if}, {then}
    Every time {if}, {then} | Assuming {if}, {then} | If {if}, it follows that {then} | If {if}, that means {then}
    As soon as {if}, {then} | In the event that {if}, {then} | When {if} then {then} | While {if}, {then}
    *Any time {if}, {then} | *So long as {if}, {then} | *In cases where {if}, {then} | *Assuming that {if}, {then}
    *If {if}, this implies that {then} | *Whenever {if}, it follows that {then}
""")
# The consequent comes first, and the antecedent may have a pronoun.
THEN_FIRST = _split_templates("""
    {then} if {if} | {then} if {if} | {then} if {if} | {then} if {if} | {then}, if {if} | {then} when {if}
    {then} when {if} | {then} whenever {if} | {then} as long as {if} | {then}, as long as {if} | {then} once {if}
    {then} provided that {if} | {then}, provided {if} | {then} provided {if} | {then} in case {if}
    {then} on condition that {if} | {then} every time {if} | {then} while {if} | {then} as soon as {if}
    *{then} so long as {if} | *{then}, provided that {if} | *{then} in the event that {if} | *{then} any time {if}
""")
WITH_NOUN = _split_templates("""
    {who2} {thens2} | {who2} {thens2} | {who2} {thens2} | {who2} {thens2} | {who2} {thens2} | {who2} {thens2}
    {who2} {thens2} | All {who2} {thens2} | All {who2} {thens2} | All {who2} {thens2} | Every {who} {thens}
    Every {who} {thens} | Each {who} {thens} | Any {who} {thens} | {a_who} {thens} | {a_who} {thens}
    All of the {who2} {thens2} | All our {who2} {thens2} | Every single {who} {thens} | Our {who2} {thens2}
    *All the {who2} {thens2} | *Each and every {who} {thens} | *Any {who2} {thens2}
""")
WITH_PRONOUN = _split_templates("""
    Anyone who {ifs} {thens} | Anyone who {ifs} {thens} | Everyone who {ifs} {thens} | Whoever {ifs} {thens}
    Anything that {ifs} {thens} | Everything that {ifs} {thens} | Whatever {ifs} {thens} | Those who {ifs2} {thens2}
    Someone who {ifs} {thens} | Something that {ifs} {thens} | Anybody who {ifs} {thens} | Whoever {ifs} {thens}
    All who {ifs2} {thens2} | Anyone that {ifs} {thens} | One who {ifs} {thens}
    *Everybody who {ifs} {thens} | *Anything which {ifs} {thens} | *All those who {ifs2} {thens2}
""")
# The slots `not_thens` hold the affirmative form of a negative conclusion.
WITH_NO = _split_templates("""
    No {who} {not_thens} | No {who} {not_thens} | No {who2} {not_thens2} | No {who2} {not_thens2}
    Nobody who {ifs} {not_thens} | No one who {ifs} {not_thens} | Nothing that {ifs} {not_thens}
    *None of the {who2} {not_thens2}
""")
WITH_GERUND = _split_templates("""
    {being_if} means {being_then} | {being_if} implies {being_then} | {being_if} means that you {thens2}
    {being_if} means you {thens2} | *{being_if} entails {being_then}
""")
FOR_ALL = _split_templates(
    "Everyone {thens} | Everybody {thens} | Everything {thens} | All people {thens2} | Anyone {thens}"
)
FOR_NONE = _split_templates("Nobody {not_thens} | No one {not_thens} | Nothing {not_thens} | No person {not_thens}")
# Necessary conditions: a false condition implies a false conclusion. The slots hold the affirmative forms.
ONLY = _split_templates("""
    Only {not_who2} {not_thens2} | Only {not_who2} {not_thens2} | Only those who {not_ifs2} {not_thens2}
    Only {not_who2} {not_thens2} | To {not_be_then}, you must {not_be_ifs} | You must {not_be_ifs} to {not_be_then}
    Nobody {not_thens} unless they {not_ifs2} | In order to {not_be_then}, a person must {not_be_ifs}
    Only someone who {not_ifs} {not_thens} | *Only {a_not_who} {not_thens} | *You have to {not_be_ifs} to {not_be_then}
""")
ONLY_FOR_A_KIND = _split_templates("""
    To {not_be_then}, {kind} must {not_be_ifs} | {kind2} must {not_be_ifs} to {not_be_then}
    {kind2} {not_thens2} only if they {not_ifs2} | {kind2} {thens2} unless they {not_ifs2}
    {kind} {not_thens} only if it {not_ifs} | {kind} {thens} unless it {not_ifs}
    To {not_be_then}, {kind2} must {not_be_ifs} | *{kind2} need to {not_be_ifs} in order to {not_be_then}
""")
ONLY_IF = _split_templates(
    "{not_then} only if {not_if} | {not_then} only when {not_if} | *{not_then}, but only if {not_if}"
)
UNLESS = _split_templates("{then} unless {not_if} | {then}, unless {not_if}")

# Lead-ins of lists. The last word determines the form of the items: an infinitive, a verb phrase or a clause.
CONDITION_LEAD_INS = _split_templates("""
    {who2} {thens2} if | {who2} {thens2} if | {who2} {thens2} if they | {who2} {thens2} if they | {a_who} {thens} if
    {a_who} {thens} if | {a_who} {thens} if they | {who2} {thens2} when | {who2} {thens2} provided that
    {a_who} {thens} when | You {thens2} if | You {thens2} if you | *{who2} {thens2} as long as
""")
REQUIREMENT_LEAD_INS = _split_templates("""
    To {be_then}, {a_who} must | To {be_then}, {a_who} must | To {be_then}, {who2} must | To {be_then}, you must
    To {be_then}, you must | To {be_then}, you need to | To {be_then}, {who2} have to
    In order to {be_then}, {who2} must | {who2} {thens2} only if | {who2} {thens2} only if they
    {a_who} {thens} only if | You {thens2} only if you | *To {be_then}, {a_who} needs to
""")
# The subject before the modal verb that ends a lead-in.
MODAL_LEAD_INS = _split_templates("{who2} | {who2} | {who2} | All {who2} | {a_who} | *Any {who}")

# Exceptions. `exempt` is a plural noun phrase, and `exempt_if` a clause.
EXCEPT = _split_templates("""
    except {exempt} | except {exempt} | except {exempt} | except for {exempt} | except for {exempt}
    apart from {exempt} | with the exception of {exempt} | excluding {exempt} | other than {exempt}
    except when {exempt_if} | except if {exempt_if} | but not if {exempt_if} | *except where {exempt_if}
""")
EXCEPT_INFIX = _split_templates("""
    All {who2} except {exempt} {thens2} | All {who2}, except {exempt}, {thens2} | {who2}, except for {exempt}, {thens2}
    {who2} other than {exempt} {thens2} | Except for {exempt}, {who2} {thens2} | {who2} (except {exempt}) {thens2}
    *Apart from {exempt}, all {who2} {thens2}
""")
EXCEPT_INFIX_FOR_ALL = _split_templates("""
    Everyone except {exempt} {thens} | Everyone, except {exempt}, {thens} | Everything except {exempt} {thens}
    Everyone other than {exempt} {thens} | *Everybody apart from {exempt} {thens}
""")
EXCEPT_INFIX_FOR_NONE = _split_templates("Nobody except {exempt} {not_thens} | No one other than {exempt} {not_thens}")
# These open a rule that overrides the previous one.
OVERRIDE_OPENINGS = _split_templates("However, | However, | However, | But | As an exception, | Exception:")

OPENINGS = _split_templates("""
    Also, | However, | In addition, | Note that | Please note that | Remember that | Moreover, | Finally, | Today
    We know that | Of course, | But | And | Currently, | Note: | Rule: | Fact: | Suppose that | In fact,
    As it happens, | By law, | As a rule, | *Furthermore, | *Keep in mind that | *Additionally,
""")
QUESTIONS = _split_templates("""
    Is it true that {statement}? | True or false: {statement}. | Is it the case that {statement}?
    Does it follow that {statement}? | Can we conclude that {statement}? | {statement}? | {statement}, right?
    *Can we say that {statement}? | *Is it correct that {statement}?
""")
# Text that states nothing.
HEADINGS = _split_templates("""
    {noun} rules | {noun} policy | {noun} {noun} policy | Rules | Facts | Notes | Rules for {nouns} | {noun} | {nouns}
    {noun} {noun} rules | {noun} guidelines | Section {number} | About {nouns} | Policy | Background | Our {noun} rules
    The following rules apply | Here are the rules | Here is what we know | Please read this carefully | Thank you
    {Noun} {Noun} | {Noun} Policy | {noun} and {noun} | Terms and conditions | Known facts | {noun} notes
    {noun} {noun} | {adjective} {noun} | {adjective} {noun} {noun} | {noun} {noun} {nouns} | {verbing} {nouns}
    {verbing} a {noun} | {noun} for {nouns} | {noun} in {noun} | {Noun} {Noun} {Noun} | {adjective} {nouns}
    {verbing} {adjective} {noun} | {adjective} {noun} {noun} {noun} | {noun} of {nouns} | Who can {verb} | How to {verb}
    {nouns} policy | *House rules | *{noun} checklist | *Welcome to the {noun}
""")
# Distractors that are neither facts nor rules. Their words are labeled as unread.
UNREADABLE = _split_templates("""
    Most {who2} {thens2} | Some {who2} {thens2} | Many {who2} {thens2} | Few {who2} {thens2} | Not all {who2} {thens2}
    Not every {who} {thens} | Almost all {who2} {thens2} | Several {who2} {thens2} | Half of the {who2} {thens2}
    Usually, {rule} | Sometimes {rule} | {who2} {hedged2} | {name} {hedged} | If {if}, {name} {hedged}
    Maybe {fact} | Perhaps {fact} | It is possible that {fact} | It is unclear whether {fact} | It seems that {fact}
    It is not true that {rule} | It is false that {fact} | {name} thinks that {fact} | {name} says {fact}
    {name} hopes that {fact} | {name} denies that {fact} | Nobody knows if {fact} | {name} {thens} or {ifs}
    Either {fact} or {if} | {who2} {thens2} or {ifs2} | {rule}, except {prose} | {rule}, except for {name}
    {rule}, except during the {noun} | {then} if and only if {if} | {fact} until {if} | {fact} before {if}
    {fact} instead of {name} | They {thens2} | This {thens}
    {be_then} | {be_then} | {being_if} | {name} used to {be_then} | {name} wants to {be_then} | {name} might {be_then}
    {name} would {be_then} | {name} refuses to {be_then} | {name} tried to {be_then} | Otherwise, {fact}
    To {be_then}, {name} {ifs} | If someone {verbs} someone, {then} | If {if}, {name} {verbs} them
    Anyone who {verbs} something that {ifs} {thens} | If a person {verbs} another person, that person {thens}
    {name} {verbs} everyone who {ifs} | {name} {verbs} all {who2} | {who2} whose {noun} {ifs} {thens2}
    If {name} {verbs} someone, they {thens2} | We only give {nouns} to {who2} | {who2} {thens2}, and so do {nouns}
    Anyone who {verbs} a {noun} or a {noun} {thens} | {who2} {thens2}, whatever they {verb}
    {who2} must: {be_then} | The following {nouns} {thens2} | Both {thens2} | {fact} yesterday, but not any more
    The same goes for {name} | This does not apply to {nouns} | {name} is more {adjective} than {name}
    {fact} {prose} | {rule}, {prose} | {prose} {fact} | If {prose}, {then} | If {if}, {prose} | {who2} {prose}
    {name} {prose} | Anyone who {ifs} {prose} | {prose} | {prose} | {prose} | {prose} | {prose} | {prose}
    *Hardly any {who2} {thens2} | *{name} doubts that {fact} | *Supposedly {fact}
""")
EMPHASIZED_WORDS = "not|cannot|never|must|may|only|no|unless|except|prohibited"
HEDGES = "probably|usually|often|sometimes|rarely|seldom|possibly|generally|typically|normally|mostly|hardly|almost"
ADVERBS = "also|also|also|always|automatically|still|now|currently|definitely|already|certainly|therefore"
