// Package web is the console: pages that are rendered on the server from the
// control API. It holds no rights of its own, and no state but which sessions are open. Each call carries the
// token of the person who is signed in, which is kept in a sealed cookie; see
// session.go.
//
// # Pages
//
// A page is a [pageBuilder] and a template. The builder makes its gRPC calls
// through a [request], and returns a [page]: a title, the name of a template, and
// that template's data. The leader filters and pages every list, so that no page
// grows with the cluster.
//
// The browser's own request for a page gets an empty shell, whose script asks again
// with the session's key (static/load.js). A page's URL also serves events, if they
// are asked for in the Accept header. After each change in the cluster the server renders the page again (live.go),
// and a script edits the old one to match (static/morph.js). So a page needs no
// code of its own to stay current.
//
// To add a page, write its builder in a file named page_*.go, define its template
// in ./templates, and list it in [pageRoutes]. Give each element that may come and
// go an id or a data-key, by which the script tells it from its siblings. The
// functions that templates can call are in [templateFuncs].
//
// # Actions
//
// An [action] is a change that a button makes. GET /do/NAME returns a dialog that
// asks for confirmation, as POST /ask/NAME does for a form, and POST /do/NAME makes the change. To add one, declare
// it in actions.go, list it in [allActions], and offer it on a page with
// [request.buttons].
//
// # Scripts and styles
//
// The files in ./static are served as they are, with no build step. The scripts
// are ES modules with their types in JSDoc. The content security policy forbids
// inline scripts and styles.
package web
