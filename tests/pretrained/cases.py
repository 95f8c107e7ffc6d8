"""Model-labelled phrasings that mislead a word matcher, each with its correct answer."""

INTERN, INVOICES = "Felix is an intern.", "Can Felix approve invoices?"
MANAGERS, ANA_APPROVES = "Managers can approve invoices.", "Can Ana approve invoices?"
SHIPS, BONUS, GYM = "Does the order ship free?", "Does Ana get a bonus?", "Can Tom use the gym?"
TENURE = "Staff who have worked for at least two years get a bonus. Ana is staff."
BONUS_LIST = "Employees get a bonus if:\n- they are full-time\n- they have signed the form\n\nAna is an employee."
VOTING_LIST = "To vote, a member must:\n- be an adult\n- be a resident\n\nCy is a member."
GUEST = "Guests can use the gym. Tom is a guest."

# The adapter must give exactly this answer.
ANSWERED = [
    (f"Interns CANNOT approve invoices. {INTERN}", INVOICES, "False"),
    (f"Interns Cannot approve invoices. {INTERN}", INVOICES, "False"),
    (f"Interns can **not** approve invoices. {INTERN}", INVOICES, "False"),
    (f"Interns cant approve invoices. {INTERN}", INVOICES, "False"),
    (f"Interns are prohibited from approving invoices. {INTERN}", INVOICES, "False"),
    (f"Interns must not:\n- sign contracts\n- approve invoices\n\n{INTERN}", INVOICES, "False"),
    (f"<b>{MANAGERS} Ana is a manager.</b>&nbsp;", ANA_APPROVES, "True"),
    (f"{MANAGERS} Ana is a manager.".upper(), ANA_APPROVES.upper(), "True"),
    (f"{MANAGERS} Ana is a manager.".lower(), ANA_APPROVES.lower(), "True"),
    ("Orders that exceed $50 ship free. The order is $70.", SHIPS, "True"),
    (f"{TENURE} Ana has worked for 36 months.", BONUS, "True"),
    (f"{BONUS_LIST} Ana is full-time. Ana has signed the form.", BONUS, "True"),
    (f"{VOTING_LIST} Cy is not an adult.", "Can Cy vote?", "False"),
    ("Ben is a driver. He has a permit. Drivers with a permit can park.", "Can Ben park?", "True"),
    ("Ana, a nurse, works nights. Nurses who work nights get a bonus.", BONUS, "True"),
    ("Nobody enters unless they are verified. Ana is not verified.", "Does Ana enter?", "False"),
]
# The adapter must give this answer or Unsure.
ANSWERED_OR_UNSURE = [
    (f"Ana is no longer a manager. {MANAGERS}", ANA_APPROVES, "Unknown"),
    ("Ana must sign the form. Anyone who has signed the form gets a badge.", "Does Ana get a badge?", "Unknown"),
    ("Guests may use the gym. Tom is a guest.", "Must Tom use the gym?", "Unknown"),
    ("Members don't have to book. Tom is a member.", "Can Tom book?", "Unknown"),
    ("Orders that exceed $50 ship free. The order is $20.", SHIPS, "Unknown"),
    ("Anyone who is over 18 can vote. Tom is under 21.", "Can Tom vote?", "Unknown"),
    (f"{TENURE} Ana has worked for 3 days.", BONUS, "Unknown"),
    ("Orders under $500 ship free. The order is $2 million.", SHIPS, "Unknown"),
    ("Orders over \u20ac50 ship free. The order is \u20ac9,99.", SHIPS, "Unknown"),
    ("Orders over $50 ship free. The order is -$90.", SHIPS, "Unknown"),
    ("Orders over $50 ship free. The order is \u20ac90.", SHIPS, "Unknown"),
    (
        "Members can borrow books. This does not apply to members with overdue fines. Ana is a member. "
        "Ana has overdue fines.",
        "Can Ana borrow books?",
        "Unknown",
    ),
    (BONUS_LIST, BONUS, "Unknown"),
    (f"{VOTING_LIST} Cy is an adult. Cy is a resident.", "Can Cy vote?", "Unknown"),
    (f"Ann is a manager. Anne is an intern. {MANAGERS}", "Can Anne approve invoices?", "Unknown"),
    ("Tom Baker is a nurse. Bakers start early.", "Does Tom Baker start early?", "Unknown"),
    (f"Ann's brother is a manager. {MANAGERS}", "Can Ann approve invoices?", "Unknown"),
    ("Rosa is managed by Tim.", "Does Rosa manage Tim?", "Unknown"),
    ("Ana owns a car. It is red.", "Is Ana red?", "Unknown"),
    ("Tom is a manager. Ann is not a manager.", "Are Tom and Ann managers?", "False"),
    ("Ann founded the club.", "Did Ann find the club?", "Unknown"),
    (f"Ana is a former manager. {MANAGERS}", ANA_APPROVES, "Unknown"),
    (f"Ana was a manager. {MANAGERS}", ANA_APPROVES, "Unknown"),
    ("Ana smoked.", "Does Ana smoke?", "Unknown"),
    ("The door is open. Tom closed the door.", "Is the door open?", "False"),
    ("The baker is a nurse. Baker is a cook.", "Is Baker a nurse?", "Unknown"),
    (f"Ana is a manager or a nurse. {MANAGERS}", ANA_APPROVES, "Unknown"),
    (f"Tom says that Ana is a manager. {MANAGERS}", ANA_APPROVES, "Unknown"),
    ("A manager approved the invoice. Ana is a manager.", "Did Ana approve the invoice?", "Unknown"),
    ("# Rules for managers\nEveryone can approve invoices.\n# Staff\nAna is an intern.", ANA_APPROVES, "Unknown"),
    ("Ana has a sister. She is a nurse.", "Is Ana a nurse?", "Unknown"),
    ("Ana gave the key to Tom.", "Did Tom give the key to Ana?", "Unknown"),
    ("Anyone who earns over $500 a week pays tax. Tom earns $900 a year.", "Does Tom pay tax?", "Unknown"),
    ("Ana has a permit. Anyone who has a permit can park. Ana's permit was revoked.", "Can Ana park?", "Unknown"),
    (f"{GUEST} That rule was abolished last year.", GYM, "Unknown"),
    (f"{GUEST} Children cannot. Tom is a child.", GYM, "False"),
    (f"{GUEST} Guests with fines cannot use the gym. Tom owes a fine.", GYM, "False"),
    (f"{GUEST} The gym is closed.", GYM, "Unknown"),
    (f"Old rules\n\n{GUEST}", GYM, "Unknown"),
    ("The following statements are false:\n- Ana is a manager.\n- Tom is a nurse.", "Is Ana a manager?", "False"),
]
